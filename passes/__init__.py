"""The built-in passes, one a file. Each is an ordinary plugin."""

if __name__ != "tpbackend.passes":
    raise ImportError("import this folder as 'tpbackend.passes'")
