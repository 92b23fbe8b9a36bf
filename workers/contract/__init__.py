"""What inferq expects of an engine, as a test that runs on any. It is `inferq doctor --engine`."""
