// Swagger UI, for /docs.

// Swagger UI would keep the form's fields as the body of the next content type, and then send nothing.
function clearBody(setRequestContentType, { oas3Actions }) {
  return ({ value, pathMethod }) => {
    oas3Actions.setRequestBodyValue({ value: undefined, pathMethod });
    return setRequestContentType({ value, pathMethod });
  };
}

SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#swagger-ui",
  deepLinking: true,
  // By default it sends the schema's address to an online validator.
  validatorUrl: null,
  plugins: [() => ({ statePlugins: { oas3: { wrapActions: { setRequestContentType: clearBody } } } })],
});
