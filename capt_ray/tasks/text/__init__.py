"""The text task, which scores a response or the assistant turns of a chat."""
