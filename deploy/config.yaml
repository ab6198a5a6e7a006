apiVersion: v1
kind: ConfigMap
metadata:
  name: baton
data:
  MODEL: HuggingFaceTB/SmolLM2-135M-Instruct
