"""The one way in for jobs, shared by the API, the web form and batches."""
