//! SKELETON

use std::sync::Arc;

use lockstep_model::{ChangesReply, ChangesRequest, Error, FeedInfo, Result};

use super::Coordinator;

impl Coordinator {
    pub async fn changes(self: &Arc<Self>, _table: &str, _request: ChangesRequest) -> Result<ChangesReply> {
        Err(Error::internal("SKELETON"))
    }

    pub async fn set_feed(self: &Arc<Self>, _table: &str, _name: &str, _since: Option<&str>) -> Result<FeedInfo> {
        Err(Error::internal("SKELETON"))
    }

    pub async fn get_feed(self: &Arc<Self>, _table: &str, _name: &str) -> Result<FeedInfo> {
        Err(Error::internal("SKELETON"))
    }

    pub async fn list_feeds(self: &Arc<Self>, _table: &str) -> Result<Vec<FeedInfo>> {
        Err(Error::internal("SKELETON"))
    }

    pub async fn drop_feed(self: &Arc<Self>, _table: &str, _name: &str) -> Result<()> {
        Err(Error::internal("SKELETON"))
    }
}
