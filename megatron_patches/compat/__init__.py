"""Every monkeypatch. Each is a named function that says why it exists; importing applies none."""
