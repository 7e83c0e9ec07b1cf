"""The public library: `load` gives a runtime, which makes sessions. docs/library.md describes it."""
