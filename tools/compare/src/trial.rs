//! One trial, in the process that has been started for it.

use std::sync::Arc;

use anyhow::{Result, bail};

use crate::plan::{Contender, Trial};
use crate::results::Figure;
use crate::stores::{blockyard, caches, files, fjall, foyer, rocksdb};
use crate::workloads::{self, hits, measure};

/// Measures one contender on one workload.
#[tokio::main]
pub async fn run(trial: &Trial) -> Result<Vec<Figure>> {
    use Contender::*;
    let (contender, setup) = (trial.contender, workloads::setup(trial));
    match contender {
        Blockyard | ShardLocal | Blocking | Buffered | NearlyFull | OneShard => {
            measure(trial, blockyard::Blockyard::open(setup, contender).await?).await
        }
        FoyerUring | FoyerPsync => {
            measure(trial, foyer::Foyer::open(setup, contender).await?).await
        }
        Fjall => measure(trial, fjall::Fjall::open(setup)?).await,
        Rocksdb => measure(trial, rocksdb::Rocksdb::open(setup)?).await,
        Files => measure(trial, files::Files::open(setup)?).await,
        FoyerMemory => hits(trial, &Arc::new(caches::foyer(setup))).await,
        QuickCache => hits(trial, &Arc::new(caches::quick_cache(setup))).await,
        Moka => hits(trial, &Arc::new(caches::moka(setup))).await,
        Fio1 | Fio64 | Fio128 | FioVerify => bail!("fio is a program of its own"),
    }
}
