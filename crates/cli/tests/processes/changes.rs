//! The client's updates and its pages of changes.

use lockstep_client::{ChangeOptions, ChangePages, Params};

use crate::cluster::Cluster;
use crate::notes::{self, TABLE, integers};

/// The id of each change, and whether it is a delete, until a page has no more.
async fn catch_up(pages: &mut ChangePages) -> Vec<(i64, bool)> {
    let mut changes = Vec::new();
    loop {
        let page = pages.next().await.unwrap().unwrap();
        changes.extend(integers(&page.rows, "id").into_iter().zip(page.deleted));
        if !page.more {
            changes.sort_unstable();
            return changes;
        }
    }
}

#[tokio::test]
async fn a_feed_moves_only_past_consumed_pages_and_following_outlasts_its_node() {
    let mut cluster = Cluster::start().await;
    let client = cluster.client();
    notes::create(&client, 2, 0..5).await;
    let options = ChangeOptions { feed: Some("mirror".into()), limit: Some(2), ..Default::default() };
    let mut pages = client.change_pages(TABLE, options.clone()).await.unwrap();
    assert_eq!(catch_up(&mut pages).await, Vec::from_iter((0..5).map(|id| (id, false))));
    assert!(pages.next().await.unwrap().is_none());

    let updated = client.update_where(TABLE, "id = 1", &[("body", "upper(body)")], Params::new()).await;
    assert_eq!(updated, Ok(1));
    // The first consumer stops without asking for more, so the second sees the same change.
    let mut pages = client.change_pages(TABLE, options.clone()).await.unwrap();
    assert_eq!(catch_up(&mut pages).await, [(1, false)]);
    let mut pages = client.change_pages(TABLE, ChangeOptions { follow: true, ..options }).await.unwrap();
    assert_eq!(catch_up(&mut pages).await, [(1, false)]);
    pages.record().await.unwrap();
    assert_eq!(Some(&*client.get_feed(TABLE, "mirror").await.unwrap().since), pages.since());

    let (changes, _) = tokio::join!(catch_up(&mut pages), async {
        client.list_feeds(TABLE).await.unwrap();
        cluster.nodes.remove(0);
        client.delete(TABLE, notes::keys(&[3])).await.unwrap()
    });
    assert_eq!(changes, [(3, true)]);
}
