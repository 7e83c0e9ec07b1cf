"""The command line, run in the tests' own process so that torch is imported once."""

from typer.testing import CliRunner

from kvkeep_server.cli import app


def kvkeep(*arguments):
    """Gives what it printed. An error that `main` would print as one line is raised."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout
