from flopcast.cli import main

main()
