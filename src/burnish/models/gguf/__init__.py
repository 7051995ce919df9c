"""Writing a decoder as the one GGUF file that llama.cpp and Ollama load.

`families.py` has the table of families, and makes a `Conversion` of a model's shapes. `vocabulary.py` describes its
tokenizer. Both refuse what llama.cpp would compute differently, and need no weight for that. `writer.py` then writes
the file, and `modelfile.py` gives what Ollama wants beside it.
"""
