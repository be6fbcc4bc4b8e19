"""Generated programs, for comparing what tasks return with what plain calls do."""
