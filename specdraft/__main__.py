from specdraft.cli import main

main()
