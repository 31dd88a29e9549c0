"""The HTTP edge: the OpenAI API, keys and limits."""
