"""Taking an export to where it is used: llama.cpp, Ollama and the hub."""
