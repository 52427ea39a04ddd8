from gradwire.cli.main import main

main()
