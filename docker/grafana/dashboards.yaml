apiVersion: 1
providers:
  - name: slideaug
    options: {path: /dashboards}
