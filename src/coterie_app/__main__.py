from coterie_app.cli import main

main()
