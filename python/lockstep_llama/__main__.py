"""python -m lockstep_llama is the lockstep command."""

from lockstep_llama.command import main

main()
