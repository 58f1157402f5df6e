"""Compute decisions and reasons on Spark. Requires Java 17 and the `spark` extra."""

from pyspark.sql import SparkSession

import triad_mlflow as triad

X, y, *_ = triad.synthetic.make_credit_portfolio()
reason_policy = triad.ReasonPolicy("lower_is_better", cutoff=0.3)
explainer = triad.TriadExplainer(triad.fit_lgbm_gam(X, y), reasons=reason_policy)
model_info = triad.log_model(explainer)

spark = SparkSession.builder.master("local[2]").getOrCreate()
explain = triad.spark_udf(spark, model_info.model_uri, output="explanation")
decisions = spark.createDataFrame(X).withColumn("triad", explain())
declines = decisions.where("triad.adverse")
declines.select("triad.probability", "triad.reasons.text").show(5, truncate=120)
