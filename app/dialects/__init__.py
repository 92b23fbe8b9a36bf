"""Messages and Responses as pure functions: a request to a chat request, and a log to events."""
