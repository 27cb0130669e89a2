from kvell.cli import main

main()
