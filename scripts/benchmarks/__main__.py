from scripts.benchmarks.cli import main

main()
