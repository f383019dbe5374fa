"""The dual problem behind every verb: its solvers and its one derivative rule."""
