"""What a run or a comparison found, for people: words, tables and one self-contained page."""
