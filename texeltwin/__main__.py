from texeltwin.cli import main

main()
