from webcron.cli import main

main(prog_name="webcron")
