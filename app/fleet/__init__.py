"""What operators do to nodes, shared by the worker API and the dashboard."""
