import pytest

from kvkeep.errors import InputError
from kvkeep.text import files
from kvkeep.text.files import read_text

TEXT = "Où?\n\nHere.\n"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_bom_and_line_endings_change_nothing(tmp_path, encoding, ending):
    (path := tmp_path / "text").write_bytes(TEXT.replace("\n", ending).encode(encoding))
    assert read_text(path) == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"\xef\xbb\xbfa\r\nb\r\n" + TEXT.encode("cp1252"), r"not UTF-8 \(byte 0xF9 on line 3\)"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        ("plain".encode("utf-16-le"), "zero byte on line 1"),
        (b"x" * 101, "larger than"),
    ],
)
def test_a_file_that_is_no_text_is_refused(tmp_path, monkeypatch, data, message):
    monkeypatch.setattr(files, "MOST_BYTES", 100)
    (path := tmp_path / "text").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_text(path)


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    for path in (tmp_path, tmp_path / "missing"):
        with pytest.raises(InputError, match="cannot read"):
            read_text(path)
