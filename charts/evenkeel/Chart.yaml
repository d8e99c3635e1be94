apiVersion: v2
name: evenkeel
description: A scheduler and operator that keeps nodes evenly loaded and pipelines running through node loss
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.32.0-0"
keywords: [scheduler, batch, fault-tolerance]
