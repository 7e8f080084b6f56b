"""spark-submit backfill.py --config FILE [PATH...] [--since TIME] [--until TIME] [--again]"""

from molehill.cli.jobs import submit

if __name__ == "__main__":
    submit("backfill")
