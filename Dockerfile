# Run `make dist` first, or `make image` for both. The binaries are static, so the image needs nothing else.
FROM scratch
COPY target/dist/evenkeel target/dist/evenkeel-shim /
USER 65532:65532
ENTRYPOINT ["/evenkeel"]
CMD ["serve"]
