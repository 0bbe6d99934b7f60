// The summary panels that several dashboards share. Each call returns a new builder, since layout mutates the panel.

import { createStatPanel } from "./builders.js";
import { aggregateByNode, extraReads, pagingIncidents, reads, sumOrZero, weightByReads } from "./queries.js";

export const createPagingIncidentsPanel = () =>
  createStatPanel("Paging incidents", "none", sumOrZero(pagingIncidents), [[1, "red"]]).description(
    "Open incidents of severity warning or critical. Unknown while no daemon is scraped.",
  );

export const createExtraReadsPanel = () =>
  createStatPanel("Extra database reads", "ops", sumOrZero(extraReads), [[1, "orange"]]).description(
    "The database reads above the baseline that the open paging incidents cause.",
  );

export const createNodesDownPanel = () =>
  createStatPanel("Nodes down", "none", `sum(1 - ${aggregateByNode("redis_up")})`, [[1, "red"]]).description(
    "Nodes whose latest poll failed.",
  );

export const createReadsPanel = () =>
  createStatPanel("Reads", "ops", `sum(${reads})`).description("Key lookups on all nodes, excluding the daemon's probes.");

export const createHitRatioPanel = () =>
  createStatPanel("Hit ratio", "percentunit", weightByReads("cachewarden_hit_ratio")).description(
    "The share of reads that hit, over all nodes. Unknown without reads.",
  );
