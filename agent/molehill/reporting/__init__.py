"""HTML pages, and the grading of a backtest."""
