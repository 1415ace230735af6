"""The agents. They know no environment, logger or file layout."""
