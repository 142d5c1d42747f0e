"""A study as one offline HTML page, and its outcome as text for the terminal."""
