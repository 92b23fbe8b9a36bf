"""The parts of `inferq batch`."""
