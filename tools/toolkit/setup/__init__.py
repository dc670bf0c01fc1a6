"""Builds the project, and installs llama.cpp and whatever else is missing in .local."""
