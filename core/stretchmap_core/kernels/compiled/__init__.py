"""Loops over float32 tensors on the CPU, compiled for this processor when a large job first needs them.

Each does in one pass what takes torch several, and runs without the interpreter's lock. `language` says how one is
written, and `compiler` turns it into machine code. LLVM comes with llvmlite, so no compiler has to be installed.
"""
