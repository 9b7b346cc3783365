"""Changes the text of the plugin's kernels for one test."""

from tokenplane_cuda import compiler


def plant(monkeypatch, file, text, replacement):
    files = dict(compiler.sources())
    assert text.encode() in files[file]
    files[file] = files[file].replace(text.encode(), replacement.encode())
    monkeypatch.setattr(compiler, "sources", lambda: files)
