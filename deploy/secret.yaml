# Baton refuses to start while either is empty. Make each with: openssl rand -hex 32
apiVersion: v1
kind: Secret
metadata:
  name: baton
stringData:
  BATON_SECRET: ""
  BATON_API_KEY: ""
