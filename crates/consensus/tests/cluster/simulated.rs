//! A host on a simulated machine, whose crash is the drop of its runtime.

use std::sync::Arc;

use futures::FutureExt;
use lockstep_consensus::{Config, Host, LogBackend, MemoryLogs, Start};
use lockstep_env::Env;
use lockstep_env::files::RealFiles;
use lockstep_model::Incarnation;

use crate::harness::{GROUP, List, id, item, items, loopback, soon};

#[test]
fn a_crash_keeps_every_acknowledged_write_and_adds_none_that_was_not_begun() {
    let dir = tempfile::tempdir().unwrap();
    let config = Config { log: LogBackend::Memory(MemoryLogs::default()), ..Config::new(id(0), dir.path()) };
    for life in 0..6 {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let host = runtime.block_on(async {
            let env = Env::simulated(life as u64, Arc::new(RealFiles), || 0);
            let (host, list) =
                (Host::open(config.clone(), env, loopback().await).await.unwrap(), Arc::new(List::default()));
            let found = Start::Found { voters: vec![id(0)], leader: id(0) };
            let group = host.start_group(GROUP, Incarnation(0), found, list.clone()).await.unwrap();
            soon("a read", async { while group.read_barrier().await.is_err() {} }).await;
            assert_eq!(list.items(), items(life));
            group.propose(item(life)).await.unwrap();
            // It is queued, and no task runs again to write it.
            assert!(group.propose("too late".into()).now_or_never().is_none());
            host
        });
        if life % 2 == 0 { drop((host, runtime)) } else { drop((runtime, host)) }
    }
}
