apiVersion: v2
name: kvferry
description: Many instances of a language model as one OpenAI-compatible server, with live migration.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
