"""Tables and queries in the shape of TPC-H. They are not that benchmark, nor comparable with it."""

from pathlib import Path

from pyspark.sql import Observation, SparkSession
from pyspark.sql.functions import expr

# Rows at scale 1.
CUSTOMERS, SUPPLIERS, PARTS, ORDERS = 150_000, 10_000, 200_000, 1_500_000
LINES_PER_ORDER = 4
FILES_PER_TABLE = 32

QUERIES = {
    # After query 3.
    "Three-way join": """
        select o_key, o_date, sum(l_price * (1 - l_discount)) as revenue
        from customer join orders on c_key = o_customer join lineitem on o_key = l_order
        where c_segment = 1 and o_date < date '1995-03-15' and l_shipped > date '1995-03-15'
        group by o_key, o_date order by revenue desc, o_key limit 10""",
    # After query 9.
    "Five-way join": """
        select s_nation, c_segment, year(o_date) as year, sum(l_price - p_cost * l_quantity)
        from lineitem join part on p_key = l_part join supplier on s_key = l_supplier
            join orders on o_key = l_order join customer on c_key = o_customer
        where p_name like '%ab%'
        group by s_nation, c_segment, year order by s_nation, c_segment, year""",
    # After query 18.
    "Aggregation and join": """
        select c_name, o_key, quantity
        from (select l_order, sum(l_quantity) as quantity from lineitem group by l_order)
            join orders on o_key = l_order join customer on c_key = o_customer
        where quantity > 150 order by quantity desc, o_key limit 100""",
}


def generate(spark: SparkSession, folder: Path, scale: float) -> None:
    """Writes the tables as Parquet. Every value is a function of its row's number."""
    customers, suppliers, parts, orders = (
        max(1, round(rows * scale)) for rows in (CUSTOMERS, SUPPLIERS, PARTS, ORDERS)
    )

    def below(limit: int, salt: int, row: str = "id") -> str:
        return f"pmod(xxhash64({row}, {salt}), {limit})"

    def money(limit: int, salt: int) -> str:
        return f"cast({below(limit * 100, salt)} / 100 as decimal(12, 2))"

    def ordered(order: str) -> str:
        return f"date_add(date '1992-01-01', int({below(2400, 0, order)}))"

    order = f"id div {LINES_PER_ORDER}"
    text = "md5(string(id))"
    tables = {
        "customer": (customers, ["id c_key", f"{text} c_name", f"{below(5, 1)} c_segment"]),
        "supplier": (suppliers, ["id s_key", f"{below(25, 2)} s_nation"]),
        "part": (parts, ["id p_key", f"{text} p_name", f"{money(1000, 3)} p_cost"]),
        "orders": (
            orders,
            ["id o_key", f"{below(customers, 4)} o_customer", f"{ordered('id')} o_date"],
        ),
        "lineitem": (
            orders * LINES_PER_ORDER,
            [
                f"{order} l_order",
                f"{below(parts, 5)} l_part",
                f"{below(suppliers, 6)} l_supplier",
                f"1 + {below(50, 7)} l_quantity",
                f"{money(100_000, 8)} l_price",
                f"cast({below(11, 9)} / 100 as decimal(12, 2)) l_discount",
                f"date_add({ordered(order)}, int({below(120, 10)})) l_shipped",
                f"{text} l_comment",
            ],
        ),
    }
    for name, (rows, columns) in tables.items():
        table = spark.range(0, rows, 1, FILES_PER_TABLE).selectExpr(*columns)
        table.write.parquet(str(folder / name))


def register(spark: SparkSession, folder: Path) -> None:
    for table in folder.iterdir():
        spark.read.parquet(str(table)).createOrReplaceTempView(table.name)


def query(spark: SparkSession, name: str) -> str:
    rows = spark.sql(QUERIES[name]).collect()
    if not rows:
        raise ValueError(f"'{name}' has no rows at this scale")
    return repr(rows)


def sort(spark: SparkSession) -> str:
    """Sorts the largest table, and gives a digest of its rows."""
    seen = Observation()
    lines = spark.table("lineitem").sort("l_shipped", "l_part")
    digest = expr("sum(hash(l_order, l_price, l_comment))").alias("digest")
    lines.observe(seen, digest).write.format("noop").mode("overwrite").save()
    return repr(seen.get)


def group_in_python(spark: SparkSession) -> str:
    """Shuffles an RDD of Python's objects: the customer with the most orders."""
    orders = spark.table("orders").select("o_customer", "o_key").rdd
    groups = orders.map(lambda row: (row[0], row[1])).groupByKey(16)
    return repr(groups.map(lambda group: (len(list(group[1])), group[0])).max())
