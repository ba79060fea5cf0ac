"""Real servers for the tests, started on loopback from Debian's packages."""
