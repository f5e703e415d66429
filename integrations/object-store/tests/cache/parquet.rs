//! The parquet crate's asynchronous reader, through the cache.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt, TryStreamExt};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use parquet::arrow::arrow_reader::ArrowReaderOptions;
use parquet::arrow::async_reader::AsyncFileReader;
use parquet::arrow::{ArrowWriter, ParquetRecordBatchStreamBuilder};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};

use crate::rig::{PART, Rig};

const GROUPS: i64 = 5;
const ROWS_PER_GROUP: i64 = 4000;

struct File(Arc<dyn ObjectStore>, Path);

fn external(error: object_store::Error) -> ParquetError {
    ParquetError::External(error.into())
}

impl AsyncFileReader for File {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, Result<Bytes>> {
        self.0.get_range(&self.1, range).map_err(external).boxed()
    }

    fn get_byte_ranges(&mut self, ranges: Vec<Range<u64>>) -> BoxFuture<'_, Result<Vec<Bytes>>> {
        async move { self.0.get_ranges(&self.1, &ranges).await.map_err(external) }.boxed()
    }

    fn get_metadata<'a>(
        &'a mut self,
        _: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, Result<Arc<ParquetMetaData>>> {
        Box::pin(async move {
            let size = self.0.head(&self.1).await.map_err(external)?.size;
            Ok(Arc::new(ParquetMetaDataReader::new().load_and_finish(self, size).await?))
        })
    }
}

fn row_group(group: i64) -> RecordBatch {
    let ids = group * ROWS_PER_GROUP..(group + 1) * ROWS_PER_GROUP;
    let names = ids.clone().map(|id| (id % 7 > 0).then(|| format!("row {}", id * id)));
    let columns: [(_, ArrayRef); 2] = [
        ("id", Arc::new(Int64Array::from_iter_values(ids))),
        ("name", Arc::new(StringArray::from_iter(names))),
    ];
    RecordBatch::try_from_iter(columns).unwrap()
}

async fn rows(store: impl ObjectStore, path: &Path) -> Vec<RecordBatch> {
    let reader = ParquetRecordBatchStreamBuilder::new(File(Arc::new(store), path.clone()));
    let reader = reader.await.unwrap().with_batch_size(ROWS_PER_GROUP as usize);
    reader.build().unwrap().try_collect().await.unwrap()
}

#[tokio::test]
async fn the_rows_are_the_same_and_later_passes_fetch_no_data() {
    let (mut rig, path) = (Rig::new().await, Path::from("table.parquet"));
    let written = Vec::from_iter((0..GROUPS).map(row_group));
    let mut writer = ArrowWriter::try_new(Vec::new(), written[0].schema(), None).unwrap();
    for group in &written {
        writer.write(group).unwrap();
        writer.flush().unwrap();
    }
    let file = writer.into_inner().unwrap();
    let parts = (file.len() as u64).div_ceil(PART);
    assert!(parts > 20);
    rig.origin.put(&path, file.into()).await.unwrap();

    let store = rig.store();
    assert!(rows(store.clone(), &path).await == written);
    assert_eq!((rig.origin.heads(), rig.origin.gets()), (1, parts));

    assert!(rows(store, &path).await == written);
    assert_eq!((rig.origin.heads(), rig.origin.gets()), (1, parts), "a second pass");

    rig.restart().await;
    assert!(rows(rig.store(), &path).await == written);
    assert_eq!((rig.origin.heads(), rig.origin.gets()), (2, parts), "after a restart");

    assert!(rows(rig.origin.clone(), &path).await == written, "without the cache");
}
