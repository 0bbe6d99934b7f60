// The cache dashboard's panels for replication, Cluster and Sentinel.

import { createTimeSeriesPanel, createTimelinePanel } from "./builders.js";
import { aggregateByNode, selectNodesByRole } from "./queries.js";

const nodeStates = [
  `${aggregateByNode("redis_up")} == 0`,
  selectNodesByRole("master"),
  `2 * ${selectNodesByRole("slave")}`,
  `3 * ${selectNodesByRole("sentinel")}`,
];

export const nodeRolesPanel = createTimelinePanel("Node roles", "{{node}}", nodeStates.join(" or "), {
  0: ["down", "red"],
  1: ["primary", "green"],
  2: ["replica", "blue"],
  3: ["sentinel", "purple"],
})
  .span(12)
  .height(8)
  .description("Shows which node is `down`, the promotion in a `failover`, and the second primary in a `split_brain`.");

export const slotsPanel = createTimeSeriesPanel("Unavailable hash slots", "none", {
  "{{cache}}": `16384 - min by (cache) (${aggregateByNode("redis_cluster_slots_ok")})`,
})
  .span(6)
  .decimals(0)
  .noValue("Not a cluster")
  .description("Slots that are unassigned, suspected or failed according to any node. Above zero in `slots_down`.");

export const quorumPanel = createTimeSeriesPanel("Sentinel quorum", "none", {
  "usable sentinels": `min(${aggregateByNode("redis_sentinel_master_ok_sentinels")})`,
  quorum: `max(${aggregateByNode("redis_sentinel_master_setting_ckquorum")})`,
})
  .span(6)
  .decimals(0)
  .noValue("No sentinels")
  .description("A failover requires the quorum and a majority of all sentinels. With fewer, the incident is `quorum_lost`.");
