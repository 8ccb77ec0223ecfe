"""Windows' own Python, PowerShell and wheels under Wine, for the tests in tests/wine."""
