from opreg_codegen.cli import main

main()
