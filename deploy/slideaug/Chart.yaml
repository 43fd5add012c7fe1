apiVersion: v2
name: slideaug
description: Online augmentation for computational pathology
version: 0.4.0
appVersion: 0.4.0
kubeVersion: ">=1.27.0-0"
