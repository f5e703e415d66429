# Sourced by the scripts beside it. Everything that they install or build goes in ./out.
# shellcheck shell=bash
set -euo pipefail

plugin=
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
out=$here/out
# The one jar is compiled against this Spark, whichever it then runs on.
base_version=3.5.10
spark_version=${SPARK_VERSION:-$base_version}
if ! [[ $spark_version =~ ^[0-9]+\.[0-9]+\.[0-9]+$ ]]; then
    echo "$0: SPARK_VERSION is '$spark_version'; it must be a release, such as 4.3.0" >&2
    exit 2
fi
export SPARK_HOME=$out/spark-$spark_version

need() {
    command -v "$1" >/dev/null || { echo "$0: $1 is missing; install $2" >&2; exit 1; }
}

# install_spark VERSION. The pyspark package is a whole Spark distribution. It is only unpacked,
# since pip would spend a minute on compressing its jars into a wheel.
install_spark() {
    local home=$out/spark-$1 partial=$out/partial-$1
    [ -d "$home" ] && return
    need python3 "Python 3 and pip"
    echo "Installing Spark $1 in $out" >&2
    rm -rf "$partial"
    python3 -m pip download --quiet --no-deps --no-binary pyspark --dest "$partial" "pyspark==$1"
    tar -xzf "$partial"/*.tar.gz -C "$partial" --strip-components 1
    mkdir "$partial/deps/python"
    mv "$partial/lib" "$partial/deps/python"
    mv "$partial/deps" "$home"
    rm -rf "$partial"
}

# compile SPARK_HOME DIR SOURCE...: the classes that DIR already has are on the class path.
compile() {
    # Not all of Spark's jars: the manifests of some list others that it lacks, which is a lint.
    local jars=("$1"/jars/{spark-,scala-library,scala-reflect,netty-,slf4j-api,metrics-core}*
        "$1"/jars/{commons-codec,commons-io,hadoop-client-api,jackson-annotations,kryo-,jsr305}*)
    mkdir -p "$2"
    javac -J-XX:TieredStopAtLevel=1 --release 11 -encoding UTF-8 -proc:none -Xlint:all -Werror \
        -classpath "$2:$(IFS=: && echo "${jars[*]}")${plugin:+:$plugin}" -d "$2" "${@:3}"
}

# prepare [--dev] SOURCE_SET...: builds the plugin and a program, and a scratch folder to run it in.
prepare() {
    local profile=() sources=() set
    if [ "$1" = --dev ]; then
        profile=(--dev)
        shift
    fi
    echo "Spark $spark_version"
    install_spark "$spark_version"
    plugin=$("$here/build" "${profile[@]}")
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    for set in cluster "$@"; do
        sources+=("$here/java/$set"/blockyard/spark/*.java)
    done
    compile "$SPARK_HOME" "$scratch/classes" "${sources[@]}"

    # Only the last run's executor logs are kept.
    rm -rf "$SPARK_HOME/work"
    export SPARK_CONF_DIR=$here/conf SPARK_LOCAL_IP=127.0.0.1 SPARK_LOCAL_HOSTNAME=127.0.0.1
    # An executor's launcher cannot tell this from the jars.
    SPARK_SCALA_VERSION=$(basename "$SPARK_HOME"/jars/spark-core_*.jar | grep -o '2\.1[23]')
    export SPARK_SCALA_VERSION SPARK_LOCAL_DIRS=$scratch/local/a,$scratch/local/b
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
