# Sourced by the scripts beside it. Everything that they install or build goes in ./out.
# shellcheck shell=bash
set -euo pipefail

plugin=
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
out=$here/out
spark_version=3.5.10
export SPARK_HOME=$out/pyspark-$spark_version/pyspark

need() {
    command -v "$1" >/dev/null || { echo "$0: $1 is missing; install $2" >&2; exit 1; }
}

# The pyspark package is a whole Spark distribution. Only its jars and launch scripts are used.
install_spark() {
    [ -d "$SPARK_HOME" ] && return
    need python3 "Python 3 and pip"
    echo "Installing Spark $spark_version in $out" >&2
    rm -rf "$out/partial"
    PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --no-deps --no-compile \
        --target "$out/partial" "pyspark==$spark_version"
    mv "$out/partial" "$(dirname "$SPARK_HOME")"
}

# compile DIR SOURCE_SET...
compile() {
    local classes=$1 sources=() jars set
    shift
    for set in "$@"; do
        sources+=("$here/java/$set"/blockyard/spark/*.java)
    done
    # Not all of Spark's jars: the manifests of some list others that it lacks, which is a lint.
    jars=("$SPARK_HOME"/jars/{spark-,scala-library,scala-reflect,netty-,slf4j-api,metrics-core}*
        "$SPARK_HOME"/jars/{commons-codec,hadoop-client-api,jackson-annotations,kryo-,jsr305}*)
    rm -rf "$classes"
    javac -J-XX:TieredStopAtLevel=1 --release 11 -encoding UTF-8 -proc:none -Xlint:all -Werror \
        -classpath "$(IFS=: && echo "${jars[*]}")${plugin:+:$plugin}" -d "$classes" "${sources[@]}"
}

# prepare [--dev] SOURCE_SET...: builds the plugin and a program, and a scratch folder to run it in.
prepare() {
    local profile=()
    if [ "$1" = --dev ]; then
        profile=(--dev)
        shift
    fi
    plugin=$("$here/build" "${profile[@]}")
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    compile "$scratch/classes" cluster "$@"

    # Only the last run's executor logs are kept.
    rm -rf "$SPARK_HOME/work"
    export SPARK_CONF_DIR=$here/conf SPARK_LOCAL_IP=127.0.0.1 SPARK_LOCAL_HOSTNAME=127.0.0.1
    export SPARK_LOCAL_DIRS=$scratch/local/a,$scratch/local/b
    classpath=$plugin:$scratch/classes
}

# submit CLASS [ARGUMENT...]
submit() {
    "$SPARK_HOME/bin/spark-submit" --class "blockyard.spark.$1" \
        --conf "spark.driver.extraClassPath=$classpath" \
        --conf "spark.executor.extraClassPath=$classpath" \
        --conf "spark.driver.extraJavaOptions=${java_options:-}" \
        --conf "spark.executor.extraJavaOptions=${java_options:-}" \
        --conf "spark.sql.warehouse.dir=$scratch/warehouse" \
        spark-internal "${@:2}"
}
