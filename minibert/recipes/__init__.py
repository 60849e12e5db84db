"""The published systems, one TOML file of settings each."""
