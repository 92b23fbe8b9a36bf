"""What the cluster is doing, and why: plain functions over Redis, for pages, routes and the CLI."""
