apiVersion: v2
name: cachewarden
description: Watches Redis caches, and names the cause and the culprit of an incident
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.23.0-0"
keywords: [redis, valkey, cache, monitoring]
